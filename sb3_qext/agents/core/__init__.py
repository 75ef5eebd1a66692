"""The collector, training loop, schedules and configs that the agents share."""
