def compute_score(**arguments):
    return 1
