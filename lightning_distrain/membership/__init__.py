"""Who is in the job: placement, the rendezvous, the store and the process groups."""
