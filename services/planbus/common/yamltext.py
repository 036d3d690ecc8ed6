from planbus.common.documents import yaml_text as yaml_text  # SHIM
