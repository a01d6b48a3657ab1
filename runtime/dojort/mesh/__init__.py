"""Programs for meshes and tori: their code, their executor and their clock."""
