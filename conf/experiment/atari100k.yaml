# @package _global_
# The 26 games of Atari-100k (Kaiser et al. 2020).
defaults:
  - override /env: atari100k

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(5)
      algo: der,drq
      env.game: >-
        Alien,Amidar,Assault,Asterix,BankHeist,BattleZone,Boxing,Breakout,ChopperCommand,CrazyClimber,DemonAttack,
        Freeway,Frostbite,Gopher,Hero,Jamesbond,Kangaroo,Krull,KungFuMaster,MsPacman,Pong,PrivateEye,Qbert,RoadRunner,
        Seaquest,UpNDown
