import io

RESULTS = io.FileIO("results", "w")  # which a repeated import would not hold back
