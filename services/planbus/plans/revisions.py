from planbus.plans.fields import unchanged as unchanged  # SHIM
