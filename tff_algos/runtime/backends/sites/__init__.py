"""The back end whose clients are at real sites. It reaches them through `driver.Sites`."""
