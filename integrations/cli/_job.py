"""The process that `run_isolated` starts. It reads a job from the open file that it is given, and replaces it."""

import pickle
import sys

from weft_attn.integrations.cli._output import CommandError

if __name__ == "__main__":
    with open(int(sys.argv.pop()), "r+b") as letter:
        try:
            result = pickle.load(letter)()
        except CommandError as refusal:
            result = refusal
        reply = pickle.dumps(result)
        letter.seek(0)
        letter.write(reply)
