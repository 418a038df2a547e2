"""The indexer of DeepSeek Sparse Attention: it scores every key for each query token, and lists the best."""
