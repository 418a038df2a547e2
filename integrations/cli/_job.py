"""The process that `run_isolated` starts. It reads a job from the open file that it is given, and replaces it."""

import pickle
import sys

from weft_attn.integrations._errors import CommandError

if __name__ == "__main__":
    with open(int(sys.argv.pop()), "r+b") as job_file:
        try:
            result = pickle.load(job_file)()
        except CommandError as refusal:
            result = refusal
        reply = pickle.dumps(result)
        job_file.seek(0)
        job_file.write(reply)
