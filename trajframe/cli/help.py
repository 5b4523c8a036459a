"""The layout of a command's help: what is required, the options in titled groups, and an example."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperOption

_NAME_WIDTH = 24


class GroupedCommand(TyperCommand):
    """Typer groups options only in its boxed help, which is slow to load and cuts long flags short at 80 columns."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(_spelling(each) for each in self._parameters(ctx) if each.required), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for each in self._parameters(ctx):
            title = "Required" if each.required else each.rich_help_panel or "General"
            groups.setdefault(title, []).append((_spelling(each).ljust(_NAME_WIDTH), each.help or ""))
        for title in sorted(groups, key=lambda title: title == "General"):
            with formatter.section(title):
                formatter.write_dl(groups[title], col_max=_NAME_WIDTH)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        # Unwrapped, so that it can be pasted.
        with formatter.section("Example"):
            formatter.write(f"  {self.epilog}\n")

    def _parameters(self, ctx: Any) -> list[TyperArgument | TyperOption]:
        return [each for each in self.get_params(ctx) if isinstance(each, TyperArgument | TyperOption)]


def _spelling(parameter: TyperArgument | TyperOption) -> str:
    flags = " / ".join(parameter.opts + parameter.secondary_opts) if isinstance(parameter, TyperOption) else ""
    return f"{flags} {parameter.metavar or ''}".strip()
