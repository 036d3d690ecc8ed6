from planbus.evals.scorecard import Trial as Trial  # SHIM
