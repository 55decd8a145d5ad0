"""A placeholder for your trainer. It reads one epoch, and a replacement pod resumes from the latest snapshot."""

import os

import feedline as fl

with fl.Client(os.environ["FEEDLINE_SERVER"]) as client, client.stream("train", consumer="trainer") as stream:
    print("resuming" if stream.resumed_from else "starting")
    row_count = 0
    for step, batch in enumerate(stream, 1):
        row_count += len(batch["value"])
        if step % 100 == 0:
            stream.commit()  # Save the model first: a position ahead of its checkpoint would skip data.
    print(f"read {row_count} rows")
