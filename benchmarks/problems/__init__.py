"""Problems with known answers, shared by the benchmarks and the tests."""
