"""The sample sizes at which scores are kept, so that like is compared with like."""

# A dataset with fewer pictures than a size is scored whole at that size.
SAMPLE_SIZES = (64, 128, 256, 512, 1024)

# A class enters a sample with this many pictures.
OPENING_SIZE = 4

# Stands for the size of imported scores, which come from other code and unknown pictures.
IMPORTED = 0
