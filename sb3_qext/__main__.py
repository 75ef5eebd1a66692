from sb3_qext.experiments.cli import main

if __name__ == "__main__":
    main()
