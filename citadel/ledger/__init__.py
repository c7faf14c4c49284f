"""The queryable record of what was issued. Neither issuance nor the safety of a rotation depends on it."""
