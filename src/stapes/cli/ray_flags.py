"""The flags of the commands that run on Ray."""

import argparse


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def add_ray_flags(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("Ray")
    flag = group.add_argument
    flag("--ray-address", metavar="ADDRESS", help="or RAY_ADDRESS; default: start Ray on this machine")
    flag("--cpus-per-worker", type=count, metavar="N", help="default: a node's, up to 16")
    flag("--max-workers", type=count, metavar="N", help="default: as many as the cluster has room for")
    return group
