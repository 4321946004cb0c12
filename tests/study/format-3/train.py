import os
import sys
import time

x, half = map(float, sys.argv[1:])
for epoch in range(1, 9):
    print(f"epoch {epoch} loss {x + half / epoch}", flush=True)
    while os.path.exists("hold") and (x, epoch) == (0.25, 5):
        time.sleep(0.1)
