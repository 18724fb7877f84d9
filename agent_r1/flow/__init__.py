"""The API that agents are written against: flows, environments, tools and rewards."""
