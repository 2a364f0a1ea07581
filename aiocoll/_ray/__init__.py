"""aiocoll behind Ray's own interfaces for collectives and tensors. Ray as a launcher is in `_rendezvous/ray/`."""
