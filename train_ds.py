"""Train a matting network: `deepspeed train_ds.py --help`."""

from mattekd.training.command import main

if __name__ == "__main__":
    main()
