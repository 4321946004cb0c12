import os
import sys
import time

kind, (x, half, epochs), seed = sys.argv[1], map(float, sys.argv[2:5]), int(sys.argv[6])
for epoch in range(1, int(epochs) + 1):
    print(f"epoch {epoch} loss {x + half / epoch + seed % 5 * x / 128}", flush=True)
    time.sleep(0.1 if os.path.exists("slow") else 0)
    while os.path.exists("hold") and epoch == 5:
        time.sleep(0.1)
