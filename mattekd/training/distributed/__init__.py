"""The ranks of a job: how they meet, agree, stop and fail."""
