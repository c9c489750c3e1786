import argparse
from pathlib import Path

from tests.support import loopback_hub


def main() -> None:
    parser = argparse.ArgumentParser(description=loopback_hub.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--port", type=int, default=0)
    for kind in ("model", "dataset"):
        parser.add_argument(f"--{kind}", action="append", default=[], metavar="REPO=DIR")
    args = parser.parse_args()
    hub = loopback_hub.Hub(args.port)
    for kind in ("model", "dataset"):
        for repo_id, folder in (item.split("=", 1) for item in getattr(args, kind)):
            hub.add(kind, repo_id, Path(folder))
    print(hub.url, flush=True)
    hub.serve_forever()


if __name__ == "__main__":
    main()
