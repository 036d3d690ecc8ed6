from planbus.admin.backups.transfer import Contents as Contents  # SHIM (the whole file)
from planbus.admin.backups.transfer import back_up as back_up  # SHIM
