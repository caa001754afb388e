"""Unquoted YAML scalars: kept as they were typed, and readable as kubectl reads them."""

import math
import re

_TRUE = re.compile("y|Y|yes|Yes|YES|on|On|ON|true|True|TRUE")
_FALSE = re.compile("n|N|no|No|NO|off|Off|OFF|false|False|FALSE")
_INTEGER = re.compile(r"[-+]?(0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|[1-9][0-9]{0,18})")
_OCTAL = re.compile(r"[-+]?0[0-7]*")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


class Unquoted(str):
    """YAML would read `1.10` as 1.1, so the text is kept until it is known what its field wants."""

    @property
    def typed(self) -> str | bool | int | float:
        """Unlike PyYAML, kubectl takes `y` for true and `1e3` for 1000, and leaves dates and `1:30` alone."""
        if _TRUE.fullmatch(self) or _FALSE.fullmatch(self):
            return bool(_TRUE.fullmatch(self))
        digits = self if self.startswith("_") else self.replace("_", "")
        if _OCTAL.fullmatch(digits):
            return int(digits, 8)
        if _INTEGER.fullmatch(digits):
            return int(digits, 0)
        if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
            return int(number) if number.is_integer() and abs(number) < 2**63 else number
        return str(self)
