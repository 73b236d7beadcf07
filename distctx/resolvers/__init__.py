"""Reading a process's place in its job from the environment. Nothing here opens anything."""

from distctx.resolvers.base import EnvResolver
from distctx.resolvers.chain import resolve
from distctx.resolvers.explicit import ExplicitResolver

__all__ = ["EnvResolver", "ExplicitResolver", "resolve"]
