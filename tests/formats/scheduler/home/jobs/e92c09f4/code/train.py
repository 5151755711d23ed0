from pathlib import Path

print("hello")
Path("model.txt").write_text("weights")
