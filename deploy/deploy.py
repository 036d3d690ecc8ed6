"""Deploys an app: python deploy/deploy.py local|compose|kubernetes. See docs/deploy.md."""

from deployer.cli import main

if __name__ == "__main__":
    main()
