"""The pure pieces that the loop is assembled from."""
