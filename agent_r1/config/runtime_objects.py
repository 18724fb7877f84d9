"""Objects that a program passes to `train`, kept by name so that settings can refer to them as to any other."""
