"""The pipeline that turns a target and a drafter into an artifact."""
