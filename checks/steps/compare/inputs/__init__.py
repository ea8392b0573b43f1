"""Makes the seed programs from tests, examples and signatures, and makes new programs by varying others."""
