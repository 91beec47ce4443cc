"""Is imported only for its effect on a library."""

import mimetypes

mimetypes.add_type("application/x-shard", ".shard")
