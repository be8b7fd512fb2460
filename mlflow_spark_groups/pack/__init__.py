"""The pack format (docs/format.md). It handles bytes and arrays; `frameworks` decodes them."""
