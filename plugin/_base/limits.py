"""The sizes past which a call is refused."""

MAX_HEAD_DIM = 576  # of q and k
MAX_VALUE_DIM = 512
MAX_HEADS = 4096
MAX_SPLITS = 1024
MAX_SEED = 2**63 - 2
MAX_PAGES = 2**31 - 1
MAX_LENGTH = 2**28  # tokens of q or k, or of one page table row; a sum of a few positions then fits 32 bits
MAX_LIST = 2**24  # entries in a token's list; its tiles times MAX_SPLITS then fit 32 bits
MAX_FACTOR = 1e30  # of the scales that are given as numbers, and of their inverses; float32 then holds them
