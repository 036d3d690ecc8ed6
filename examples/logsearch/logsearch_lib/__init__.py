"""Reading, searching and summing up logs. Nothing here knows about planbus."""
