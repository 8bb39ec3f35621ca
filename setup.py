"""Maps packages to folders. The rest of the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

# kernels/ is a source root, not a package: a top-level `kernels` would shadow Hugging Face's.
setup(
    packages=find_packages(include=["gevit", "gevit.*", "posthoc", "sae", "sae.*"])
    + find_packages("kernels"),
    package_dir={
        "gevit": "gevit",
        "posthoc": "posthoc",
        "sae": "sae",
        "gevit_kernels": "kernels/gevit_kernels",
    },
    package_data={"": ["py.typed"]},
)
