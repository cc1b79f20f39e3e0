"""Training where a group of workers holds each replica. It extends ``Replica``, whose lanes then carry one part."""
