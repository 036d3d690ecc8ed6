from planbus.admin.backups.transfer import restore as restore  # SHIM (the whole file)
