"""Dense MLA over a paged cache, on sparse MLA's forwards: a query's ids are the slots of all that it sees."""
