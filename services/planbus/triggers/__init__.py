"""Run triggers: schedules, facts and messages that start runs. All but `control` is pure."""
