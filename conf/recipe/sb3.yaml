# No settings, so that the agent keeps the defaults of its class: for DQN, those of SB3.
{}
