# What every job imports. prsflow itself comes from the launcher, so that it matches the workflow.
channels:
  - conda-forge
dependencies:
  - python =3.14
  - charset-normalizer =3.5.2
  - jinja2 =3.1.6
  - matplotlib-base =3.11.2
  - numpy =2.5.5
  - pandas =3.0.6
  - python-isal =1.8.0
  - pooch =1.9.0
  - pyyaml =6.0.3
  - scipy =1.18.1
  - threadpoolctl =3.7.0
  - pip =26.2.1
  - pip: # What conda-forge lacks, or has only in an older version.
      - cyvcf2==0.35.1
      - liftover==1.5.0
      - numba==0.68.1
      - pgenlib==0.95.1
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - pyfaidx==0.9.5
      - pysam==0.24.1
      - python-calamine==0.12.0
