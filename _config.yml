title: Bias and Variance in Bayesian Deep Learning
author: the biasvar contributors
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [_build, ".*", "**.ipynb_checkpoints"]
execute:
  execute_notebooks: "off"
parse:
  myst_enable_extensions: [amsmath, colon_fence, dollarmath]
bibtex_bibfiles:
  - chapters/bibliography/sources.bib
  - chapters/bibliography/single-pass.bib
  - chapters/bibliography/malware.bib
  - chapters/bibliography/segmentation.bib
  - chapters/bibliography/digits.bib
  - chapters/bibliography/squared-error.bib
  - chapters/bibliography/theory.bib
  - chapters/bibliography/variance-sources.bib
  - chapters/bibliography/out-of-distribution.bib
latex:
  latex_engine: xelatex
  use_jupyterbook_latex: false
  latex_documents: {targetname: book.tex}
sphinx:
  extra_extensions:
    - sphinx_proof
    - sphinx.ext.autodoc
    - sphinx.ext.napoleon
    - sphinx-mathjax-offline
    - biasvar.book.extension
  config:
    # With the default, the chapter list does not open at phone width.
    html_theme_options: {navbar_persistent: []}
    bibtex_reference_style: author_year
    napoleon_use_param: false
    nb_render_markdown_format: myst
    # The docstrings give types and shapes in words.
    autodoc_typehints: none
    napoleon_attr_annotations: false
    # Names in other packages cannot become links offline, and the API page does not list DataError.
    nitpick_ignore_regex: [["py:.*", '(numpy|torch)\..*|DataError']]
    nb_merge_streams: true
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide the code
    latex_table_style: [booktabs]
    latex_domain_indices: false
    latex_use_xindy: false
    latex_elements:
      papersize: a4paper
      extraclassoptions: oneside
      printindex: ""
      figure_align: H
      fvset: \fvset{fontsize=\footnotesize}
      preamble: |
        % Keep a box's title with its first lines.
        \AddToHook{env/sphinxadmonition/before}{\par\Needspace{7\baselineskip}}
        % The references page is the bibliography's heading, so LaTeX must not add another.
        \renewenvironment{sphinxthebibliography}[1]
          {\renewcommand{\chapter}[2]{}\renewcommand{\bibname}{References}\begin{thebibliography}{#1}}
          {\end{thebibliography}}
        % Fractions in adjacent rows of a matrix must not touch.
        \AddToHook{env/matrix/begin}{\renewcommand{\arraystretch}{1.5}}
        % The tables have no numbers for a "continued" line to cite.
        \renewcommand{\sphinxtablecontinued}[1]{}
      tableofcontents: \renewcommand{\contentsname}{Contents}\sphinxtableofcontents
