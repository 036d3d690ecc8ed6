"""What planbus agents send and store: data only. Programs import from `planbus`, not from here."""
