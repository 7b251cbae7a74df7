# LDpred2-auto. SAFEGUARDS (shrink_corr, allow_jump_sign = FALSE) are for LD from other samples than the GWAS's:
# with its own, forbidding sign jumps costs a sixth of the R2 on an infinitesimal trait.
#   Rscript accuracy_ldpred2.R ld DIRECTORY THREADS
#   Rscript accuracy_ldpred2.R fit DIRECTORY THREADS STATISTICS WEIGHTS SAFEGUARDS
suppressMessages(library(bigsnpr))
arguments <- commandArgs(TRUE)
directory <- arguments[2]
cores <- min(as.integer(arguments[3]), parallel::detectCores())
options(bigstatsr.check.parallel.blas = FALSE, bigstatsr.ncores.max = cores)

if (arguments[1] == "ld") {
  genotypes <- snp_attach(snp_readBed(file.path(directory, "training.bed")))
  scores <- NULL
  for (chromosome in unique(genotypes$map$chromosome)) {
    variants <- which(genotypes$map$chromosome == chromosome)
    part <- snp_cor(genotypes$genotypes, ind.col = variants, size = 3 / 1000, ncores = cores,
                    infos.pos = genotypes$map$genetic.dist[variants])
    if (is.null(scores)) {
      ld <- as_SFBM(part, file.path(directory, "ldpred2"), compact = TRUE)
    } else {
      ld$add_columns(part, nrow(ld))
    }
    scores <- c(scores, Matrix::colSums(part^2))
  }
  saveRDS(list(ld = ld, scores = scores), file.path(directory, "ldpred2.rds"))
} else {
  saved <- readRDS(file.path(directory, "ldpred2.rds"))
  table <- read.delim(arguments[4])
  statistics <- data.frame(beta = table$BETA, beta_se = table$SE, n_eff = table$N)
  start <- snp_ldsc(saved$scores, length(saved$scores), (table$BETA / table$SE)^2, table$N, blocks = NULL)
  with_safeguards <- as.logical(arguments[6])
  set.seed(1)
  chains <- snp_ldpred2_auto(saved$ld, statistics, h2_init = max(start[["h2"]], 0.01),
                             vec_p_init = seq_log(1e-4, 0.9, 5), burn_in = 300, num_iter = 300,
                             allow_jump_sign = !with_safeguards, shrink_corr = if (with_safeguards) 0.95 else 1,
                             ncores = cores)
  spread <- sapply(chains, function(chain) diff(range(chain$corr_est)))
  sound <- which(spread > 0.95 * quantile(spread, 0.95, na.rm = TRUE))
  weights <- rowMeans(sapply(chains[sound], function(chain) chain$beta_est))
  write.table(data.frame(SNP = table$SNP, BETA = weights), arguments[5], sep = "\t", quote = FALSE, row.names = FALSE)
}
