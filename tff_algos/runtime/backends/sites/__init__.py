"""The back end whose clients are at real sites. It knows no network: see `driver.Sites`."""
