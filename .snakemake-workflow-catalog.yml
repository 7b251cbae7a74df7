usage:
  mandatory-flags:
    desc: Install the prsflow package beside Snakemake first, as the README shows.
  software-stack-deployment:
    conda: true
    apptainer: false
    apptainer+conda: false
  report: true
