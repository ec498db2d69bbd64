"""When? Windows, passes, EMCON, clock trust and the training plan, as pure functions of `now`."""
