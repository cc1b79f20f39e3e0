"""Who is in the job, how workers start, and how they find each other."""
