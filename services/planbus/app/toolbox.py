from planbus.app.tool import Toolbox as Toolbox  # SHIM
