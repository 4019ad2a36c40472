"""Converting a store that an earlier release wrote. Nothing else knows an older format."""
