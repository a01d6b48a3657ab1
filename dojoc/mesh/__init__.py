"""The mapper for meshes and tori: pipeline/, then sharding/, then codegen/."""
